"""Tool calls: telling a model of tools, holding it to them, and reading its calls."""
