"""Sources, tables, and the stages that the methods of Dataset describe."""
