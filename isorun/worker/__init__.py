"""The code that runs inside a training's process, and in its parent, the keeper. Standard library only."""
