"""The attached drafters, and the planner that sizes their trees."""
