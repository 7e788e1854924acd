"""File input and output: meshes, arrays, tables and indices."""
