"""Running a network on a device: checked inputs, what a program does and costs, and compiled code."""
