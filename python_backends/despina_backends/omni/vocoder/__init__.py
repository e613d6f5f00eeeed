"""The vocoders of omni models, which turn a talker's codes into sound."""
