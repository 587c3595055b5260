"""The disk tier's bytes. `baton/worker/sharing/` decides what is written and read, and when.

entry    the stored format: one file for some heads of one item
folder   those files on a file system, and the bound on them
rank     one rank's work on its own heads, which runs on threads
jobs     the pieces of that work, as the worker's loop sees them
"""
