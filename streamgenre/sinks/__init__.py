"""Event sinks: ZeroMQ, MQTT and notifications. The web sink is in `streamgenre.web`."""
