"""The worker's end of streams: commands, TCP ports, the console and the power switch."""
