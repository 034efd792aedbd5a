"""Each kind of holder that a lease can have: fleetrpc's client, TVM's client, or a submitted job."""
