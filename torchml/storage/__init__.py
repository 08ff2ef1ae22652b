"""The file format, atomic writes, and the migrations of pickles."""
