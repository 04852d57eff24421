"""One folder for each stage, with its facts, its step and all that only it uses. The modules are what several share."""
