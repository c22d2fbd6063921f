"""Remote stores of model files. `interface` defines what each implements, and `urls` opens one."""
