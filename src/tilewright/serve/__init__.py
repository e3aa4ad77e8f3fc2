"""OpenAI's HTTP interface to the engine. One thread steps the model, and an event loop does all the rest."""
