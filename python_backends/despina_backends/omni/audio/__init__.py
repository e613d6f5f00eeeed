"""Sound on its way into an omni model: the audio encoder, and the listen stage that runs it."""
