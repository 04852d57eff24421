"""What the tests and benchmarks build with: tiny models, real vocabularies, planted faults and real programs."""
