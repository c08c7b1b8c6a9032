"""The stages that the methods of Dataset add."""
