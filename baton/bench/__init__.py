"""`baton bench`: load for any server with the OpenAI API, and a comparison of this machine's splits."""
