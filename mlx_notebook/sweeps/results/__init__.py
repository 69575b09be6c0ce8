"""Statistics and tables of the rows that have been graded."""
