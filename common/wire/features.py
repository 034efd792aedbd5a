"""What a peer can do beyond release 0.1.0. Each lists its own, and the other side uses only what is listed."""

FILE_DETAILS = "file-details"  # streams and archives of files may hold links, modes, times and notes
OBJECT_QUESTIONS = "object-questions"  # the worker has the built-ins `fleetrpc.object.*`

OF_WORKERS = (FILE_DETAILS, OBJECT_QUESTIONS)
