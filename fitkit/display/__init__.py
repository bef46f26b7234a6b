"""All that draws: progress, tables and plots."""
