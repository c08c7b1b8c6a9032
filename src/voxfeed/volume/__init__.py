"""Volume, its plan, Boxes, and rendering a plan into a buffer."""
