"""The generate stage with `--engine-url`: a vLLM server samples the tokens, and all else is done here."""
