"""The cases, references and timing behind `truetile verify` and `truetile bench`."""
