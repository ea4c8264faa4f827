"""The layer protocol, the graph, and the reading of jaxprs: what everything else stands on."""
