"""The listening test of the thesis (chapter 3), which turns listeners' votes into training data."""
