"""What a reduced failure needs, what avoids it and whose fault it looks like. Every statement is tested."""
