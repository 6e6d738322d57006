"""TGI's generate.v2 and generate.v3 services, as one adapter over the engine."""
