"""NATS as the bus between nodes, and listeners for NATS, RabbitMQ and Kafka."""
