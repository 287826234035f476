from sb3_shapefix.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
