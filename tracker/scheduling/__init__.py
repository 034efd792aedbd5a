"""Which request gets which worker, and what is known of each worker and lease."""
