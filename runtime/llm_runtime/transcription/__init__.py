"""Speech to text with Whisper.

`audio` decodes an upload and splits it into the 30-second windows that the model takes. `whisper`
builds each window's prompt and parses its output. `transcriber` runs the windows on the engine.
"""
