"""The prefill role: turns prompts into KV pages and sends them."""
