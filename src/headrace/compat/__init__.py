"""Everything that depends on another library's private names or spelling, in one file for each library."""
