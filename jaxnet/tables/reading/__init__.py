"""From cells, in a frame or a file alike, to numbers, dates and categories."""
