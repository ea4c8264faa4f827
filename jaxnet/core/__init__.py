"""The layer protocol, the graph and the model: what everything else stands on."""
