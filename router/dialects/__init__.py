"""The API's dialects. Each is a thin translation to and from one internal request and one stream of deltas."""
