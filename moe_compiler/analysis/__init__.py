"""Gets plans for real modules: finds their inputs, runs `lowering`, and checks the results."""
