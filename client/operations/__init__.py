"""What a session does with its calls: files, commands, weights, timings and questions to objects."""
