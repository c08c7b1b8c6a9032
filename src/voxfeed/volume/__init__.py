"""Volume, its plan, boxes and points, and rendering a plan into a buffer."""
