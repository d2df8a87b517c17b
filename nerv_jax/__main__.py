from nerv_jax.cli.app import main

main()
