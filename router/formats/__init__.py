"""How each family of models writes its thoughts and tool calls, and reading those from a reply."""
