"""The daemon. Worker processes read and label sources; the main process numbers, stores and publishes the events."""
