"""What every request passes before its route: its id and record, CORS, its key, and its deadline."""
