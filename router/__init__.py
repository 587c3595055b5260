"""The router: the OpenAI API in front of the workers. It holds no state worth keeping, and no model."""
