from ortdiffusion.cli import main

main()
