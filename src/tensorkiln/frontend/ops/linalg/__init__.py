"""Dense factorisations as loops of core ops. Every matrix here has the shape [batch, rows, columns]."""
