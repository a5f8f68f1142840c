"""`fedkeel.run`: starts the launcher from a program or a notebook.

The launcher runs in a process of its own, and the caller only shows what that sends. So the caller's event
loop, signal handlers and environment are not touched, and gRPC is never loaded there. If the caller is
killed, the launcher is still there to end the run's processes and to remove its private files.
"""
