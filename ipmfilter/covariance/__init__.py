"""Ways to store V. Array maths only: nothing here knows optax or pytrees of parameters."""
