"""What a worker can do beyond release 0.1.0. It lists these in its profile, and peers use only what it lists."""

FILE_DETAILS = "file-details"  # streams and archives of files may hold links, modes, times and notes
OBJECT_QUESTIONS = "object-questions"  # it has the built-ins `fleetrpc.object.*`

OF_WORKERS = (FILE_DETAILS, OBJECT_QUESTIONS)
