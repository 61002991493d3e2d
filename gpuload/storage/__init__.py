"""Where bytes lie: local folders, zip archives, object stores and web servers."""
