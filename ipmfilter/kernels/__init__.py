"""The measurement update on arrays: the printed recursion, and its faster equals."""
