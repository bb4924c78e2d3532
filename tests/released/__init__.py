"""Files that release e382fa7 wrote, which every later release must still open and agree with.

`write.py` made them, with that commit first on the path. They are never written again: a later
format gets a folder of its own.
"""
