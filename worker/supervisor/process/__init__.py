"""The template and the session process, as the supervisor starts, watches and kills them."""
