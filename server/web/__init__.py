"""What every route shares: guards, parameters, bodies, errors and queues."""
