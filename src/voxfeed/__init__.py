"""Feed PyTorch from images and volumes, inside a memory budget."""
